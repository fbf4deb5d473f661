// The causal depthwise convolution.
#include "../recent.h"
#include "../steps.h"
#include "warp.cuh"

// Grid: (channels, tokens / ring), a thread per channel. Only the first `ring` tokens reach back into the
// history, so their thread alone reads and writes that column of it.
KERNEL convolve(Convolve s) {
    int channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (channel >= s.channels) return;
    Recent inputs = {s.x, s.history, *s.position, (int)s.tokens, (int)s.ring, (int)s.channels};
    int first = blockIdx.y * inputs.length;
    for (int t = first; t < min(first + inputs.length, inputs.tokens); t++) {
        float sum = 0;
#pragma unroll 4
        for (int tap = 0; tap < (int)s.taps; tap++) {
            int position = inputs.start + t - ((int)s.taps - 1 - tap) * (int)s.dilation;
            if (position >= 0) sum = fmaf(s.weights[tap * s.channels + channel], recent_at(&inputs, position)[channel], sum);
        }
        s.y[t * s.channels + channel] = silu(sum);
    }
    if (first == 0) remember(&inputs, channel, channel + 1);
}
