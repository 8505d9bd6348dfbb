"""`make gpu`: three steps, each of under seven minutes, that leave JSON in a folder as they go."""
