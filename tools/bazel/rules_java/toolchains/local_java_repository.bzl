"""Stands in for the rule that looks for a JDK."""

def local_java_repository(**_kwargs):
    pass
