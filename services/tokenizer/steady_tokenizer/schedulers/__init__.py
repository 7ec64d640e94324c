"""The links to the schedulers, and the requests that run on them."""
