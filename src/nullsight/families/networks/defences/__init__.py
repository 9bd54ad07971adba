"""Defences that rest on a network's kernel or its Lipschitz constant."""
