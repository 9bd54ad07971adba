"""Searches, which propose forged inputs. None of them grades itself."""
