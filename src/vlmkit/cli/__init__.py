"""The command line: parse, call one function, print. Imports no torch at load."""
