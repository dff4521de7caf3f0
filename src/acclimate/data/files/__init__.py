"""Files as other programs write them: archives, folders, and each format of table."""
