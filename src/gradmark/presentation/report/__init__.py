"""Reports: one page of HTML that works offline, or Markdown for a pull request."""
