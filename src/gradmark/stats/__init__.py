"""Statistics over samples: intervals, the verdict, rankings and step detection."""
