"""Implementations of attention behind one interface."""
