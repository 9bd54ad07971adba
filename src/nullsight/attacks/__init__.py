"""Searches that propose forged inputs. None of them grades itself."""
