"""What does the residual stream hold, and which parts put it there?"""
