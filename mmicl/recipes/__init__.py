"""Recipes: the whole flow as a chain of workflows.

Each workflow knows its own finished work, so a recipe needs no state of its own.
"""
