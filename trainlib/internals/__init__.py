"""All that trainlib uses of other libraries beyond their public interfaces.

They may change any of it without notice, so tests/test_internals.py tries each piece. There is a
module for each subject, so that a missing piece breaks only the helpers that need it.
"""
