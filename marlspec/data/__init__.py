"""A team's data as one block per kind and key. This layer knows no spec class."""
