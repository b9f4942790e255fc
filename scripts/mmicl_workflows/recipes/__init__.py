"""Recipes: the whole flow as a chain of the commands that a user would type.

Each command knows its own finished work, so a recipe needs no state of its own.
"""
