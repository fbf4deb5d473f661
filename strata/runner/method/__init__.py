"""What makes a comparison fair: order, statistics, equal conditions, and one timing at a time."""
