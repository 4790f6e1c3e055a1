"""A Unity scene, decision by decision, with no layout."""
