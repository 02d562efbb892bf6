"""Results as people read them: terminal, HTML, Markdown and JUnit."""
