"""The offline pages: the report and the audit's labelling page."""
