"""``trilane.Graph``: channels-last operators on float or quantised tensors."""
