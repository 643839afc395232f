"""Holds nothing but ``sitecustomize``, since all that is here can be imported by any script."""
