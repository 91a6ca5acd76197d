"""Turning labels into segment ids, without holding the labels of all the rows."""
