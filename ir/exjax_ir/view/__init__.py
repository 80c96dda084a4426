"""A program as a page of plain HTML and CSS, with no script and nothing to fetch."""
