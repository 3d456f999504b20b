import sys

from refnn.cli import main

sys.exit(main())
