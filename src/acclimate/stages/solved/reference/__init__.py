"""The source-only model that adapting has to beat."""
