"""Neighbour search on the CPU, and the structures that rule pairs out of it.

Each module imports only those beside and below it::

    narrowing, gathering            filtered searches, as plain ones among the allowed rows
    nearest, radius, few_queries    the drivers, which fill lists, graphs and counts
    self_search                     the nearest of many rows among themselves
    strips                          how queries and references are shared among threads
    plan                            the choice of a structure for a search
    index                           the segments that are kept for fitted references
    code_trial                      the estimate that chooses the codes of a fitted segment
    shared_codes                    codes that one call makes for all its threads, with no trial
    kd_tree, prefilter, listed      the segments that have a structure
    quantizer, projection           how rows become codes
    segments                        a run of references, and the direct scan
    estimate                        what a search wants, and about how long that takes
"""
