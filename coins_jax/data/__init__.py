"""Stories and rules as plain records, and the readers that make them."""
