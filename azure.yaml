name: homewatch
requiredVersions:
  azd: ">= 1.18.0" # Older ones ignore .funcignore, and would upload local.settings.json.
services:
  app:
    project: .
    language: python
    host: function
