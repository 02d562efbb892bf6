"""Other tools' formats, for import and export."""
