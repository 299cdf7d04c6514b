"""Values and checks that every other part shares."""
