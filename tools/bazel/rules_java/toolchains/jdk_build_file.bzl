"""Stands in for the BUILD file of a JDK."""

JDK_BUILD_TEMPLATE = ""
