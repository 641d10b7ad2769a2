"""Finding users' files and reading them as records, whatever their container."""
