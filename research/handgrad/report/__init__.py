"""Turns records into tables, plots and pages. All translated text is here."""
