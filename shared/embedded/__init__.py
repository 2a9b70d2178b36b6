"""The ports on one machine, and a host that drives function_app.py."""
