"""Seeded random cases through the public functions, at sizes where the routes switch themselves on.

``python tests/soak --minutes 30`` runs it, and ``--help`` lists the options. A case is a function
of its seed: ``jobs`` has the kinds of case, ``cases`` draws the rest, and ``data`` gives the rows.
"""
