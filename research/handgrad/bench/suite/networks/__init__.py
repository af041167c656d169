"""Networks as a user would write them from the manual, with no thought for speed. They are read as users' files are."""
