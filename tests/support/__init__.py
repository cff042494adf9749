"""Helpers that test modules share. Test modules never import each other."""
