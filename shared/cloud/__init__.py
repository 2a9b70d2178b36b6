"""The ports on Azure's SDKs, the Functions binding, and telemetry."""
