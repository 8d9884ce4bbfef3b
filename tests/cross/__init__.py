"""The cross test: any two values of two axes that can meet in one call do meet in some case.

=============  =====================================================================================
``axes``       the values of each axis, such as the stored dtypes, the metrics and the routes
``rules``      which values cannot meet, each with its reason, and what must meet beyond pairs
``covering``   the choice of a few hundred cases that hold every such meeting
``calls``      the input of a case, and for each kind of result its call and its check
``test_cross`` runs the cases, and holds the axes to the library's registries
=============  =====================================================================================

To add a value, give it an entry in ``axes``. A new metric needs none. If it cannot meet some other
value, cases fail until ``rules`` says why. A wrong result is never such a reason.
"""
