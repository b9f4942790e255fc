"""Audits: does a model use the image, the text and the demonstrations?"""
