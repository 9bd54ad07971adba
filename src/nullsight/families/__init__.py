"""One package for each family of models. `nullsight.registry` lists them."""
