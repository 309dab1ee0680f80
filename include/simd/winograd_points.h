/* Beside 0 and infinity, F(4x4) samples at +-NEAR and +-FAR, which loses fewer digits than the usual 1 and 2. */
static const float NEAR = 0.625f, FAR = 1.5f;
