"""Homewatch: an Event Hubs consumer that loses no event, and the app built on it."""
