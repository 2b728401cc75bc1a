"""The work around a registration: applying it, atlases, whole studies, and preparing data."""
