"""Catches the calls that a dispatch mode does not see, and tells the counters of them."""
