"""The main job: check a network, time it on every back end, and write the result up.

job        what is run, and where it is written
sections   what the report says
texts      its sentences, in both languages
plots      its figures
"""
