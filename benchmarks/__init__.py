"""Times promptwire beside its peers. Run it with scripts/benchmark."""
