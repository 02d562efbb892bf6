"""Ops to try the gradient checker on: some with one planted fault, some awkward but correct."""
