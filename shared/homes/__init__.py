"""The domain: readings, aggregates, alarms and the registry of homes."""
