"""One forgery, as a page, a figure or a line shows it. Each kind of input has its own card."""
