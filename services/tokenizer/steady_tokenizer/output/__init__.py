"""From a worker's token ids to the pieces of an answer."""
