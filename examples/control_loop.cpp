// A control loop that asks a model for its next action 100 times a second, at HIGH priority.
//
//     trilane serve &
//     c++ -std=c++17 -O2 -I "$(dirname "$(trilane c-header)")" control_loop.cpp -o control_loop
//     ./control_loop policy.onnx 1000
//
// The policy maps a state to an action, both float32 vectors of one fixed size. The simulated robot
// moves by a tenth of each action. The loop keeps its beat whatever the daemon does: if an action
// is late, the robot stands still for that step. If the daemon goes, the loop waits for its return.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <thread>
#include <vector>

#include <trilane.h>

namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr std::chrono::milliseconds period{10};

struct DaemonLost : std::runtime_error {
    using std::runtime_error::runtime_error;
};

void check(trilane_error error) {
    if (error == TRILANE_UNAVAILABLE) throw DaemonLost(trilane_message());
    if (error) throw std::runtime_error(trilane_message());
}

class Policy {
public:
    explicit Policy(const char *path) {
        trilane_client_options connecting{};
        connecting.wait_ms = 30000;
        trilane_client *client = nullptr;
        check(trilane_connect(&connecting, &client));
        client_.reset(client);

        trilane_model_options loading{};
        loading.priority = TRILANE_HIGH;
        trilane_model *model = nullptr;
        check(trilane_model_load(client, path, &loading, &model));
        const trilane_tensor *state = trilane_model_input(model, 0);
        const trilane_tensor *action = trilane_model_output(model, 0);
        if (!state || !action || state->dtype != TRILANE_FLOAT32 || action->dtype != state->dtype ||
            !state->size || action->size != state->size)
            throw std::runtime_error("the policy needs a float32 input and output of one size.");
        size_ = state->size / sizeof(float);

        // All memory is allocated here, and the first run touches it.
        check(trilane_request_new(model, &request_));
        check(trilane_run(request_));
        check(trilane_set_timeout(request_, Milliseconds(period).count()));
    }

    Policy(const Policy &) = delete;  // An open request holds its address.
    Policy &operator=(const Policy &) = delete;

    size_t size() const { return size_; }

    // Returns the action for a state, or nullptr if there is none by the deadline.
    const float *act(const std::vector<float> &state, Clock::time_point deadline) {
        if (is_open_) check(trilane_dispatch(client_.get(), 0));
        if (is_open_) return nullptr;  // The last step's request still has the memory.
        std::copy_n(state.data(), size_, static_cast<float *>(trilane_input(request_, 0)->data));
        check(trilane_submit(request_, on_end, this));
        is_open_ = true;
        double left_ms = std::max(Milliseconds(deadline - Clock::now()).count(), 0.0);
        check(trilane_dispatch(client_.get(), left_ms));
        const trilane_tensor *action = is_open_ ? nullptr : trilane_output(request_, 0);
        return action ? static_cast<const float *>(action->data) : nullptr;
    }

private:
    static void on_end(trilane_request *, trilane_error error, void *context) noexcept {
        static_cast<Policy *>(context)->is_open_ = false;
        if (error == TRILANE_TIMEOUT || error == TRILANE_UNAVAILABLE) return;
        if (error) std::fprintf(stderr, "%s\n", trilane_message());
    }

    // Closing the client frees its model and its request.
    std::unique_ptr<trilane_client, void (*)(trilane_client *)> client_{nullptr, trilane_close};
    trilane_request *request_ = nullptr;
    size_t size_ = 0;
    bool is_open_ = false;
};

struct Robot {
    std::vector<float> state;
    long moves = 0, misses = 0;
};

void control(Robot &robot, Policy &policy, long moves) {
    robot.state.resize(policy.size(), 1.0f);
    for (auto next = Clock::now(); robot.moves < moves; std::this_thread::sleep_until(next)) {
        next = std::max(next, Clock::now() - period / 2) + period;  // Lost time is not made up.
        if (const float *action = policy.act(robot.state, next)) {
            for (size_t i = 0; i < policy.size(); i++) robot.state[i] += action[i] / 10;
            robot.moves++;
        } else {
            robot.misses++;
        }
    }
}

}  // namespace

int main(int argc, char **argv) {
    if (argc != 3) {
        std::fprintf(stderr, "usage: %s POLICY MOVES\n", argv[0]);
        return 2;
    }
    Robot robot;
    for (long moves = std::atol(argv[2]); robot.moves < moves;) {
        try {
            Policy policy(argv[1]);
            std::fprintf(stderr, "In control.\n");
            control(robot, policy, moves);
        } catch (const DaemonLost &lost) {
            std::fprintf(stderr, "Standing still: %s\n", lost.what());
            std::this_thread::sleep_for(10 * period);
        } catch (const std::exception &error) {
            std::fprintf(stderr, "%s\n", error.what());
            return 1;
        }
    }
    std::printf("%ld moves, %ld missed steps. The state is", robot.moves, robot.misses);
    for (float each : robot.state) std::printf(" %g", static_cast<double>(each));
    std::printf("\n");
}
