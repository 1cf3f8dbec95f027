"""Settings, their sources, errors, and the private torch names that Paceline relies on."""
