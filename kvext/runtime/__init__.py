"""Runs the planner's steps through the decoder, over one block of pages."""
