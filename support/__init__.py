"""The plumbing behind the scripts. Nothing here needs reading in order to learn the method.

CONTRIBUTING.md has a map of the packages.
"""

import sys

from .released import OldPaths  # relative, as the installed command imports this by another name

sys.meta_path.append(OldPaths())
